"""Every route and RPC that the server has, and a way to knock at each."""

import re
from pathlib import Path

import grpc
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import Client
from tests.e2e.credentials import Credentials
from tests.e2e.raw_http import RawConnection, head
from tests.e2e.server import Server

ROUTE_TABLE = Path(__file__).resolve().parents[2] / "scheduler/api/http/routes.cc"
PROBES = {
    "GET /health",
    "GET /ready",
    "GET /metrics",
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
}
STATUS = {"GET /status", "/cistern.v1.AdminService/GetStatus"}
CONTROLS = {"POST /flush_cache", "POST /sleep", "POST /wake_up"} | {
    f"/cistern.v1.AdminService/{name}" for name in ("FlushCache", "Sleep", "Wake")
}
LET_IN, NO_KEY, FORBIDDEN = "let in", "no valid key", "forbidden"


def routes() -> list[str]:
    """From the route table, each as "METHOD PATH"."""
    (table,) = re.findall(r"kRoutes = .*?\(\{(.*?)\}\);", ROUTE_TABLE.read_text(), re.S)
    found = re.findall(r'\{"(\w+)",\s*"([^"]+)"', table)
    assert len(found) == table.count("{"), "a route was not understood"
    return [f"{method} {path}" for method, path in found]


def rpcs(server: Server) -> list[str]:
    """The paths that reflection lists, and reflection's own older name, which it does not."""
    database = ProtoReflectionDescriptorDatabase(server.client.channel)
    pool = descriptor_pool.DescriptorPool(database)
    return ["/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"] + [
        f"/{service}/{method.name}"
        for service in database.get_services()
        for method in pool.FindServiceByName(service).methods
    ]


def knock_over_http(server: Server, route: str, credentials: Credentials) -> str:
    headers = [f"{name}: {value}" for name, value in credentials.headers.items()]
    with RawConnection(server, head(*route.split(), *headers), credentials=credentials) as raw:
        status = raw.read().status
    return {200: LET_IN, 400: LET_IN, 401: NO_KEY, 403: FORBIDDEN}[status]


def knock_over_grpc(client: Client, path: str) -> str:
    call = client.channel.unary_stream(path)(b"", timeout=DEADLINE_SECONDS)
    try:
        next(call)
    except grpc.RpcError as error:
        return {
            grpc.StatusCode.INVALID_ARGUMENT: LET_IN,
            grpc.StatusCode.UNAUTHENTICATED: NO_KEY,
            grpc.StatusCode.PERMISSION_DENIED: FORBIDDEN,
        }[error.code()]
    call.cancel()
    return LET_IN


def walk(server: Server, credentials: Credentials) -> dict[str, str]:
    """Sends an empty request to each. Wake comes after Sleep, so the server is left awake."""
    outcomes = {route: knock_over_http(server, route, credentials) for route in routes()}
    with Client(server.grpc_address, credentials=credentials) as client:
        outcomes |= {path: knock_over_grpc(client, path) for path in rpcs(server)}
    assert outcomes.keys() > PROBES | STATUS | CONTROLS
    return outcomes
