"""OpenAI's Responses API, on engines that speak chat."""
