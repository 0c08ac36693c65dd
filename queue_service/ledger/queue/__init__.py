"""The statements that change a request's state, from admission to delivery."""
