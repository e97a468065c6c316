"""Everything that a toolset imports. It loads before Django does."""

from apps.authoring.content import (
    Audio,
    EmbeddedResource,
    Image,
    Message,
    ResourceLink,
    Text,
    ToolResult,
)
from apps.authoring.context import AsyncWorkflow, Caller, Context, Workflow
from apps.authoring.errors import (
    Declined,
    Expired,
    LlmError,
    Refused,
    Rejected,
    StepTimeout,
    ToolError,
)
from apps.authoring.handles import Handle, workspace
from apps.authoring.llm import Completion, Llm
from apps.authoring.options import Approval, Header
from apps.authoring.questions import Ask, Confirm, Decision, Roots, Sample
from apps.authoring.toolset import Toolset
from apps.protocol.client import Client
from apps.protocol.errors import ProtocolError

__all__ = [
    "Approval",
    "Ask",
    "AsyncWorkflow",
    "Audio",
    "Caller",
    "Client",
    "Completion",
    "Confirm",
    "Context",
    "Decision",
    "Declined",
    "EmbeddedResource",
    "Expired",
    "Handle",
    "Header",
    "Image",
    "Llm",
    "LlmError",
    "Message",
    "ProtocolError",
    "Refused",
    "Rejected",
    "ResourceLink",
    "Roots",
    "Sample",
    "StepTimeout",
    "Text",
    "ToolError",
    "ToolResult",
    "Toolset",
    "Workflow",
    "workspace",
]
