"""Anthropic's Messages and Message Batches, translated to and from chats and batches."""
