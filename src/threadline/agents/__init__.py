"""Ready-made agents. Declare one as you would your own: `app.agent(chat_model("llama3.2", url=...))`."""

from threadline.agents._frameworks import from_langgraph, from_openai_agents, from_pydantic_ai
from threadline.agents._model import chat_model
from threadline.agents._upstream import upstream

__all__ = ["chat_model", "from_langgraph", "from_openai_agents", "from_pydantic_ai", "upstream"]
