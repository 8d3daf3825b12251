"""Settings of endpoints."""

from dataclasses import dataclass

from shuttle.settings.section import Section, setting, size, whole
from shuttle.sizes import MIB


@dataclass(frozen=True)
class RpcSettings(Section):
    section = "rpc"

    mailbox_messages: int = setting(
        8192, whole(2), "The most messages that one sender may have waiting at one endpoint."
    )
    mailbox_size: int = setting(
        128 * MIB, size, "The bytes that one sender may have waiting at one endpoint."
    )
