// Start Swagger UI.

const root = new URL("..", import.meta.url);
const spec = await (await fetch(new URL("openapi.json", root))).json();
// Only the browser knows the prefix that a proxy has put before the paths.
spec.servers = [{ url: root.href.replace(/\/$/, "") }];

window.SwaggerUIBundle({ spec, dom_id: "#reference", deepLinking: true, validatorUrl: null });
