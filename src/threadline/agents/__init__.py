"""Ready-made agents. Declare one as you would your own: `app.agent(chat_model("llama3.2", url=...))`."""

from threadline.agents.model import chat_model

__all__ = ["chat_model"]
