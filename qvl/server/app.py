"""The FastAPI application and its routes.

All routes run on the event loop and do no long work there, so the light ones respond even under load.
"""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from qvl.engine.engine import Engine
from qvl.options.settings import Settings
from qvl.server.dialects.llama_server.replies import props
from qvl.server.dialects.ollama import cards as ollama
from qvl.server.errors import ApiError, json_response
from qvl.server.exchange import Exchange
from qvl.server.guard import Guard
from qvl.server.page.routes import FILES as PAGE_FILES
from qvl.server.page.routes import PageRoutes, static_file
from qvl.server.policy import Policy
from qvl.server.preparing import Preparer
from qvl.server.routes import Routes
from qvl.server.service import Service

# A model with one of these tokens writes pages in tags that are control tokens. Without them its answers are empty.
_PAGE_TAGS = {"<doctag>", "<doclang>"}


def create_app(engine: Engine, name: str, defaults: Settings, policy: Policy) -> FastAPI:
    """Build the application that serves `engine` under the model name `name`, and start the engine's warm-up."""
    service = Service(engine, policy)
    if _PAGE_TAGS & engine.tokenizer.added.keys():
        defaults = defaults.updated({"show_special": True})
    preparer = Preparer(engine, name, defaults, policy)
    routes = Routes(preparer)
    started = int(time.time())
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, policy=policy, open_paths=frozenset({"/health", "/v1/health", *PAGE_FILES}))
    if policy.origins:
        app.add_middleware(CORSMiddleware, allow_origins=policy.origins, allow_methods=["*"], allow_headers=["*"])

    posted = routes.by_path()
    fixed: dict[str, Any] = {
        "/api/version": {"version": ollama.VERSION},
        "/api/tags": {"models": [routes.cards.listed]},
        "/api/ps": {"models": [routes.cards.running]},
        "/props": props(engine.info, name, defaults, engine.tokenizer),
    }
    if policy.serves_page:
        page = PageRoutes(preparer)
        posted |= page.by_path()
        fixed["/page/about"] = page.about

    async def post(request: Request) -> Response:
        path = request.scope["path"]
        return Exchange(service, posted[path], service.page_queue if path.startswith("/page/") else service.queue)

    async def get(request: Request) -> Response:
        return json_response(fixed[request.scope["path"]])

    for path in posted:
        app.add_api_route(path, post, methods=["POST"])
    for path in fixed:
        app.add_api_route(path, get, methods=["GET", "HEAD"])

    @app.get("/responses/{response_id}")
    @app.get("/v1/responses/{response_id}")
    async def stored_response(response_id: str) -> Response:
        return json_response(routes.store.get(response_id).response)

    @app.delete("/responses/{response_id}")
    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        routes.store.get(response_id, remove=True)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    def model_card(model_id: str) -> dict[str, Any]:
        facts = {"max_model_len": engine.info.context_size, "vision": engine.info.vision is not None}
        return {"id": model_id, "object": "model", "created": started, "owned_by": "qvl"} | facts

    @app.get("/models")
    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card(name)]})

    @app.get("/v1/models/{model_id:path}")
    async def one_model(model_id: str) -> Response:
        return json_response(model_card(model_id))

    @app.api_route("/v1/health", methods=["GET", "HEAD"])
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        service.check_health()
        return json_response({"status": "compiling" if service.compiling else "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def page_file(request: Request) -> Response:
        return static_file(request.scope["path"])

    for path in PAGE_FILES if policy.serves_page else ():
        app.add_api_route(path, page_file)

    app.add_api_route("/", lambda: Response(), methods=["HEAD"])  # Ollama's clients look for a server with this

    @app.exception_handler(ApiError)
    async def api_error(request: Request, error: ApiError) -> Response:
        return service.without_paths(error).response(request.scope["path"])

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        route = f"{request.method} {request.scope['path'][:100]}"
        missing = ApiError(f"there is no {route}; answers are at POST /v1/chat/completions", error.status_code)
        return missing.response(request.scope["path"])

    return app
