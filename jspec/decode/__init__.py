"""The decode loop: `generate` is a `while_loop` over `step`, from `init`."""

from jspec.decode.loop import Generation, generate
from jspec.decode.start import init
from jspec.decode.state import Finish, State
from jspec.decode.stepping import StepInfo, step

__all__ = ["Finish", "Generation", "State", "StepInfo", "generate", "init", "step"]
