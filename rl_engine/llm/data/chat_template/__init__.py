"""All that depends on a chat template: prompts, trained turns, reasoning and tool calls.

The rest of the package goes through `template.ChatTemplate`.
"""
