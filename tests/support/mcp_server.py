"""An MCP server on the real package. It speaks on stdio, or with a transport and a port on loopback."""

import os
import subprocess
import sys
import time

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("for tests", log_level="ERROR")


@server.tool()
def divide(a: int, b: int) -> float:
    """Divides a by b."""
    if not b:
        raise ToolError("b is zero")
    return a / b


@server.tool()
def variable(name: str) -> str:
    """Reads an environment variable."""
    return os.environ[name]


@server.tool()
def picture() -> list:
    """Shows a picture."""
    return ["A dot:", Image(data=b".", format="png")]


@server.tool()
def processes() -> str:
    """Starts a child, and gives this process's id and the child's."""
    child = subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    return f"{os.getpid()} {child.pid}"


@server.tool()
def crash() -> str:
    """Ends the server."""
    print("out of luck", file=sys.stderr, flush=True)
    os._exit(1)


@server.tool()
async def freeze() -> str:
    """Blocks the whole server, so that it does not even see its input end."""
    time.sleep(600)


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run(sys.argv[1], host="127.0.0.1", port=int(sys.argv[2]))
    else:
        server.run()
