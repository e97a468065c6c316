"""Who is calling and what they may use: teams, keys, grants and the audit log."""
