"""Many runs on a cluster under random faults, checked against a ledger outside it."""
