"""The FastAPI application: routes, the dashboard's files, and errors as one message."""

import mimetypes
import sqlite3
from importlib import metadata, resources
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from localsgd_common.errors import Error
from localsgd_server.web.api import Watched, refusal, steering_routes, watching_routes

STATIC = Path(__file__).with_name("static")
# The browser itself then refuses other hosts and inline scripts. Plotly needs inline styles.
CONTENT_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'; "
    "base-uri 'none'; form-action 'none'"
)


def create_app(run: Watched) -> FastAPI:
    """Return the application of a single run."""

    async def find() -> Watched:
        return run

    app = empty_app("Watch and steer a federated training run.", "index.html")
    app.include_router(watching_routes(find))
    app.include_router(steering_routes(find))
    return app


def web_page(file: str, root: str = "") -> Response:
    """Return a page of the dashboard. `root` leads from its address to the application's."""
    page, dialog = ((STATIC / name).read_text("utf-8") for name in (file, "token-dialog.html"))
    text = page.replace("{root}", root).replace("{token-dialog}", dialog)
    return HTMLResponse(text, headers={"Content-Security-Policy": CONTENT_POLICY})


def empty_app(summary: str, front_page: str) -> FastAPI:
    """Return an application with the dashboard's files and the errors, and no API yet."""
    app = FastAPI(
        title="localsgd",
        version=metadata.version("localsgd"),
        summary=summary,
        # FastAPI's own documentation pages load their scripts from another host.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        responses={
            401: refusal("The token is missing or wrong."),
            "4XX": refusal("The request is not valid."),
        },
    )

    @app.get("/", include_in_schema=False)
    async def dashboard() -> Response:
        return web_page(front_page)

    @app.get("/static/plotly.min.js", include_in_schema=False)
    async def plotly() -> Response:
        script = resources.files("plotly") / "package_data" / "plotly.min.js"
        return FileResponse(str(script), headers={"Cache-Control": "max-age=86400"})

    # The Windows registry often calls scripts plain text, and browsers then refuse to run them.
    mimetypes.add_type("text/javascript", ".js")
    app.mount("/static", StaticFiles(directory=STATIC))

    @app.exception_handler(Error)
    async def refused(request: Request, error: Error) -> Response:
        return JSONResponse({"detail": str(error)}, 409)

    @app.exception_handler(sqlite3.Error)
    async def unreadable(request: Request, error: sqlite3.Error) -> Response:
        return JSONResponse({"detail": f"cannot read the run's history: {error}"}, 503)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        # The default reply repeats the input, which fails on a NaN.
        problems: dict[str, list[str]] = {}
        for problem in error.errors():
            field = problem["loc"][:2][-1]
            subject = f"`{field}`" if isinstance(field, str) else "the body"
            problems.setdefault(subject, []).append(problem["msg"].removeprefix("Input "))
        detail = "; ".join(f"{key}: {', or '.join(texts)}" for key, texts in problems.items())
        return JSONResponse({"detail": detail}, 422)

    return app
