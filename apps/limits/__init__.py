"""How much a caller, a team, a toolset and a process may be asked to do."""
