"""What managed REST catalogs impose, as rules for a proxy in front of the real one."""

import json
import time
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


def no_stage_create(request: Request, forward: Forward) -> Response:
    """As Glue's REST endpoint and S3 Tables."""
    is_staging = request.path.endswith("/tables") and json.loads(request.body or "{}").get("stage-create")
    return refusal(400, "Stage-create is not supported") if is_staging else forward(request)


def no_drop_without_purge(request: Request, forward: Forward) -> Response:
    """As S3 Tables."""
    is_drop = request.method == "DELETE" and "/tables/" in request.path
    if is_drop and "purgerequested=true" not in request.path.lower():
        return refusal(400, "Tables are only dropped with a purge")
    return forward(request)


def no_refs(request: Request, forward: Forward) -> Response:
    """As Nessie and Unity Catalog."""
    updates = json.loads(request.body).get("updates", ()) if request.method == "POST" else ()
    if any(update.get("ref-name", "main") != "main" for update in updates):
        return refusal(400, "Only the main branch is supported")
    return forward(request)


def no_requirements(request: Request, forward: Forward) -> Response:
    """A broken service, whose commits are not conditional."""
    if (
        request.method == "POST"
        and b'"requirements"' in request.body
        and b"assert-create" not in request.body
    ):
        request = request.with_json({**json.loads(request.body), "requirements": []})
    return forward(request)


def overrides(properties: dict[str, str]) -> Rule:
    """The service imposes these catalog properties on its clients."""

    def rule(request: Request, forward: Forward) -> Response:
        response = forward(request)
        if not request.path.startswith("/v1/config"):
            return response
        config = json.loads(response.body)
        return Response.of_json({**config, "overrides": {**config["overrides"], **properties}})

    return rule


def unique_uuids(read: Callable[[str], bytes]) -> Rule:
    """As Lakekeeper: a staged table keeps its UUID to itself."""
    staged: set[str] = set()

    def rule(request: Request, forward: Forward) -> Response:
        if request.path.endswith("/register"):
            metadata = json.loads(read(json.loads(request.body)["metadata-location"]))
            if metadata["table-uuid"] in staged:
                return refusal(409, "A table with this UUID exists")
        response = forward(request)
        if request.method == "POST" and request.path.endswith("/tables") and response.status == 200:
            staged.add(json.loads(response.body)["metadata"]["table-uuid"])
        return response

    return rule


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


def vended_credentials(access_key_for: Callable[[str], str], life_seconds: float | None = None) -> Rule:
    """A table comes with the key for its location, if the client asks for one."""

    def rule(request: Request, forward: Forward) -> Response:
        response = forward(request)
        asked = "vended-credentials" in request.headers.get("x-iceberg-access-delegation", "")
        if not asked or response.status != 200 or b'"metadata"' not in response.body:
            return response
        table = json.loads(response.body)
        access_key = access_key_for(table["metadata"]["location"])
        table["config"] = {"s3.access-key-id": access_key, "s3.secret-access-key": SECRET_KEY}
        if life_seconds:
            table["config"]["expiration-time"] = str(int((time.time() + life_seconds) * 1000))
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


def short_tokens(life_seconds: int) -> Rule:
    """As Entra and Keycloak: a token expires, and cannot be exchanged for a new one."""
    expiry: dict[str, float] = {}

    def rule(request: Request, forward: Forward) -> Response:
        if request.path == "/token":
            if parse_qs(request.body.decode())["grant_type"] != ["client_credentials"]:
                return Response.of_json({"error": "unsupported_grant_type"}, 400)
            token = uuid.uuid4().hex
            expiry[f"Bearer {token}"] = time.monotonic() + life_seconds
            return Response.of_json(
                {"access_token": token, "token_type": "bearer", "expires_in": life_seconds}
            )
        if time.monotonic() > expiry.get(request.headers.get("authorization", ""), 0):
            return refusal(401, "The token has expired")
        return forward(request)

    return rule
