"""The tool loop, and the sources of its tools: functions, environments, tool files and MCP servers."""
