"""The service's own REST routes, one module for each group. OpenAI's are in `api/openai/`.

To add a route:

1. Write its function in the module of its group; `webhook_secrets.py` is a short example. The
   parameter `tenant: Tenant` is the caller's tenant, and `services: ServicesDep` holds the ledger
   and the rest. Raise `RefusedError` for an error reply.
2. Give it a docstring. The first line is its summary in the API reference, and the rest is its
   description.
3. If the module is new, add its `router` to `ROUTERS` in `api/app.py`.
4. Add its case to `tests/api/auth/test_tenants.py`, which checks that tenants are isolated.

Every route needs an API key unless its path is in `OPEN_PATHS` in `api/auth/callers.py`.
`dependencies=[ADMIN_ONLY]` requires an admin key.
"""
