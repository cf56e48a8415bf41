"""The calls of a `Live` as JSON over HTTP. Importing this needs the extra `serve`."""

import math
import secrets
import urllib.parse
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import fastapi
import numpy as np
import pydantic
import tree
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from starlette.datastructures import MutableHeaders

import hookrl
from hookrl.core.base.errors import DataError, HookRLError
from hookrl.core.live.ledger import LimitError, RepeatedIdError, UnknownIdError

LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1")
_PASSED_OVER = 100
_OPEN_PATHS = ("/docs", "/openapi.json")
_STATUSES = {UnknownIdError: 404, RepeatedIdError: 409, LimitError: 429, DataError: 422}
_Name = Annotated[str | int, pydantic.Field(description="Any name of yours for the episode.")]


class _Body(pydantic.BaseModel, extra="forbid", strict=True):
    pass


class Act(_Body):
    obs: Any
    episode: _Name = 0
    info: dict[str, Any] | None = None


class Report(_Body):
    id: int
    reward: float


class End(Act):
    truncated: bool = False


class Decision(pydantic.BaseModel):
    id: int
    action: Any


def _plain(value: Any) -> Any:
    """For strict JSON, in which a number that is not finite is null."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _error(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": message}, status)


def make_app(
    live: "hookrl.Live", spaces: tuple[Any, Any], token: str | None, most_bytes: int
) -> Any:
    """The calls take a fraction of a millisecond, so they run on the server's one thread."""
    app = fastapi.FastAPI(
        title="hookrl",
        version=hookrl.__version__,
        description=f"Observations are in `{spaces[0]}`, and actions in `{spaces[1]}`.",
        redoc_url=None,
        dependencies=[fastapi.Depends(HTTPBearer(auto_error=False))] if token else [],
    )

    @app.post("/act", response_model=Decision)
    async def act(body: Act) -> Any:
        """The next action of an episode, which begins here unless it is open."""
        decision = live.act(body.obs, body.episode, body.info)
        return {"id": decision.id, "action": tree.map_structure(_plain, decision.action)}

    @app.post("/report")
    async def report(body: Report) -> dict[str, Any]:
        """Give a decision's reward, once, at any time and in any order."""
        live.report(body.id, body.reward)
        return {}

    @app.post("/end")
    async def end(body: End) -> dict[str, Any]:
        """End an episode at its last observation. It is `truncated` if it was cut short."""
        live.end(body.episode, body.obs, body.truncated, body.info)
        return {}

    @app.get("/status")
    async def status() -> dict[str, Any]:
        """The latest metrics, and the counts of steps and decisions."""
        return {str(name): _plain(value) for name, value in live.status().items()}

    @app.exception_handler(HookRLError)
    async def refuse(request: Any, error: HookRLError) -> JSONResponse:
        found = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
        return _error(next(found, 503), hookrl.without_secrets(str(error)))

    @app.exception_handler(RequestValidationError)
    async def explain(request: Any, error: RequestValidationError) -> JSONResponse:
        faults = (f"{'.'.join(map(str, x['loc'][:2]))}: {x['msg']}." for x in error.errors())
        return _error(422, " ".join(faults))

    return _Door(app, token, most_bytes)


class _Door:
    """Lets a request in, and has its body read as JSON, whatever type its client has declared."""

    def __init__(self, app: Any, token: str | None, most_bytes: int) -> None:
        self._app, self._token, self._most_bytes = app, token, most_bytes

    def _refusal(self, path: str, headers: MutableHeaders) -> JSONResponse | None:
        if self._token:
            given, wanted = headers.get("authorization", ""), f"Bearer {self._token}"
            if path in _OPEN_PATHS or secrets.compare_digest(given.encode(), wanted.encode()):
                return None
            return _error(401, "Send the server's token, as: Authorization: Bearer TOKEN")
        # Any web page that is open on this machine can send requests to it.
        own = f"http://{headers.get('host', 'localhost')}"
        if urllib.parse.urlsplit(own).hostname in LOCAL_HOSTS and headers.get("origin", own) == own:
            return None
        return _error(403, "Without a token, this server answers no other host or web page.")

    async def __call__(self, scope: Any, receive: Callable[[], Awaitable[Any]], send: Any) -> None:
        headers, body, size, has_more = MutableHeaders(scope=scope), bytearray(), 0, True
        refusal = self._refusal(scope["path"], headers)
        # Most clients hear an answer only once they have sent all, so a large body is passed over.
        while has_more and size <= _PASSED_OVER * self._most_bytes:
            message = await receive()
            size, has_more = size + len(message.get("body", b"")), message.get("more_body", False)
            body += message.get("body", b"") if size <= self._most_bytes else b""
        if size > self._most_bytes:
            refusal = refusal or _error(413, f"A body may have at most {self._most_bytes:,} bytes.")

        async def replay() -> Any:
            return {"type": "http.request", "body": bytes(body)}

        headers["content-type"] = "application/json"
        await (refusal or self._app)(scope, replay, send)
