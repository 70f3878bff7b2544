"""All that depends on a chat template: the prompt, the trained turn, its end, reasoning and calls.

Importing it loads neither torch nor transformers.
"""

from rl_engine.llm.chat_template.calls import Call, Malformed
from rl_engine.llm.chat_template.exchange import Exchange
from rl_engine.llm.chat_template.rendering import Message
from rl_engine.llm.chat_template.replies import Reply
from rl_engine.llm.chat_template.template import ChatTemplate
