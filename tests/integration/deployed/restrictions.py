"""What managed REST catalogs impose, as rules for a proxy in front of the real one."""

import json
import uuid
from collections.abc import Callable
from urllib.parse import parse_qs

from tests.integration.servers.proxy import Forward, Request, Response, Rule
from tests.integration.servers.s3 import SECRET_KEY


def refusal(status: int, message: str) -> Response:
    kind = {401: "NotAuthorizedException", 403: "ForbiddenException"}.get(status, "BadRequestException")
    return Response.of_json({"error": {"code": status, "type": kind, "message": message}}, status)


def no_register_endpoint(request: Request, forward: Forward) -> Response:
    if request.path.endswith("/register"):
        return refusal(400, "No such endpoint")
    response = forward(request)
    if not request.path.startswith("/v1/config"):
        return response
    config = json.loads(response.body)
    config["endpoints"] = [endpoint for endpoint in config["endpoints"] if not endpoint.endswith("/register")]
    return Response.of_json(config)


def assigned_locations(root: Callable[[str], str]) -> Rule:
    """The service puts each table in a folder of its choice, under `root(name)`, and allows no other."""
    assigned: set[str] = set()

    def rule(request: Request, forward: Forward) -> Response:
        if request.method != "POST" or "/namespaces/" not in request.path:
            return forward(request)
        document = json.loads(request.body)
        if request.path.endswith("/tables"):
            if document.get("location"):
                return refusal(400, "The service assigns locations")
            location = f"{root(document['name'])}/{uuid.uuid4().hex}"
            assigned.add(location)
            return forward(request.with_json({**document, "location": location}))
        asked = {update["location"] for update in document.get("updates", ()) if "location" in update}
        if request.path.endswith("/register") or not asked <= assigned:
            return refusal(403, "The service assigns locations")
        return forward(request)

    return rule


def vended_credentials(access_key_for: Callable[[str], str]) -> Rule:
    """A table comes with the key for its location, if the client asks for one."""

    def rule(request: Request, forward: Forward) -> Response:
        response = forward(request)
        asked = "vended-credentials" in request.headers.get("x-iceberg-access-delegation", "")
        if not asked or response.status != 200 or b'"metadata"' not in response.body:
            return response
        table = json.loads(response.body)
        access_key = access_key_for(table["metadata"]["location"])
        table["config"] = {"s3.access-key-id": access_key, "s3.secret-access-key": SECRET_KEY}
        return Response.of_json(table)

    return rule


def read_only(table: str) -> Rule:
    namespace, name = table.split(".")

    def rule(request: Request, forward: Forward) -> Response:
        is_a_change = request.method in ("POST", "DELETE")
        if is_a_change and request.path.split("?")[0].endswith(f"/{namespace}/tables/{name}"):
            return refusal(403, f"No permission to change {table}")
        return forward(request)

    return rule


def oauth(client_secret: str, token: str) -> Rule:
    """Every request needs the token, which `/token` gives for the client's secret."""

    def rule(request: Request, forward: Forward) -> Response:
        if request.path == "/token":
            if parse_qs(request.body.decode()).get("client_secret") != [client_secret]:
                return Response.of_json({"error": "invalid_client"}, 401)
            return Response.of_json({"access_token": token, "token_type": "bearer", "expires_in": 3600})
        if request.headers.get("authorization") != f"Bearer {token}":
            return refusal(401, "A token is required")
        return forward(request)

    return rule
