"""Chats, prompts and spans as token ids."""
