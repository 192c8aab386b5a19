"""An MCP server on stdio, which notes each refund in the file that it is given."""

import json
import sys

TOOLS = [{"name": "refund", "inputSchema": {"type": "object", "properties": {}}}]


def answer(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "bank", "version": "1"}}
        return {"result": {"protocolVersion": params["protocolVersion"], **about}}
    if method == "tools/list":
        return {"result": {"tools": TOOLS}}
    if method == "tools/call":
        with open(sys.argv[1], "a") as log:
            log.write("refund\n")
        return {"result": {"content": [{"type": "text", "text": "refunded"}]}}
    return {"error": {"code": -32601, "message": "no such method"}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            head = {"jsonrpc": "2.0", "id": request["id"]}
            print(json.dumps(head | answer(request["method"], request.get("params"))), flush=True)
