"""Remote MCP servers, each served as a team's toolset."""
