"""Serve the dashboard, the API reference and their static files."""

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from queue_service.api.dashboard.files import assets

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# With this policy the browser refuses to parse strings as markup. Swagger UI needs to, for
# Markdown.
_TEXT_ONLY = f"{_POLICY}; require-trusted-types-for 'script'; trusted-types 'none'"
_READ = ["GET", "HEAD"]

router = APIRouter()


@router.api_route("/", methods=_READ, include_in_schema=False)
async def get_dashboard(request: Request) -> Response:
    return _send("index.html", request)


@router.api_route("/docs", methods=_READ, include_in_schema=False)
async def get_reference(request: Request) -> Response:
    return _send("reference.html", request, _POLICY)


@router.api_route("/assets/{name}", methods=_READ, include_in_schema=False)
async def get_asset(name: str, request: Request) -> Response:
    if name not in assets():
        raise HTTPException(404)
    return _send(name, request)


def _send(name: str, request: Request, policy: str = _TEXT_ONLY) -> Response:
    asset = assets()[name]
    headers = {
        # The browser revalidates on every load, so an upgrade shows at once.
        "Cache-Control": "no-cache",
        "ETag": asset.etag,
        "Content-Security-Policy": policy,
        "Referrer-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
    }
    if asset.etag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(asset.content, headers=headers, media_type=asset.media_type)
