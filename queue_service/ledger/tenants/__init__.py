"""The tenants' names, rate limits and budgets, as all processes share them."""
