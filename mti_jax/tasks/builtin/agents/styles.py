"""The agent's prompt formats: how questions, tool calls and results are rendered and parsed."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mti_jax.inputs.segments import Segment
from mti_jax.tasks.builtin.agents.tools import FINISH, Tool


class ToolCall(NamedTuple):
    """A tool's name, and the unparsed text of its arguments."""

    tool: str
    input: str


@dataclass(frozen=True)
class PromptStyle:
    """A prompt format. A step ends at a character of `stop`, and contains a tool call or the answer."""

    instruction: str
    question_affixes: tuple[str, str]  # prefix and suffix
    result_affixes: tuple[str, str]  # {next} in the suffix is the 1-based number of the next step
    stop: str
    call_pattern: str
    answer_pattern: str | None  # None if the answer is a call to `FINISH`
    signature_template: str
    # These render the worked examples.
    call_template: str
    answer_template: str
    plan_template: str = ""

    def render_instruction(self, tools: Iterable[Tool]) -> str:
        """Render the instruction, and a line with each tool's signature and description."""
        lines = [self.instruction]
        for tool in tools:
            signature = self.signature_template.format(tool=tool.name, input=", ".join(tool.validators))
            lines.append(f"{signature} {tool.description}".rstrip())
        return "\n".join(lines)

    def render_question(self, question: str, name: str | None = "question") -> list[Segment]:
        """Render `question` on one line, as the span `name`."""
        prefix, suffix = self.question_affixes
        return [Segment(prefix), Segment(" ".join(question.split()), name), Segment(suffix)]

    def render_result(self, result: str, step_index: int, name: str | None = "tool") -> list[Segment]:
        """Render the tool result of the 0-based step `step_index`, as the span `name`."""
        prefix, suffix = self.result_affixes
        return [Segment(prefix), Segment(result, name), Segment(suffix.format(next=step_index + 2))]

    def parse_call(self, reply: str) -> ToolCall | None:
        """Return the tool call or the answer in `reply`, or None if it contains neither."""
        if match := re.search(self.call_pattern, reply):
            return ToolCall(match[1], match[2].strip())
        match = re.search(self.answer_pattern, reply) if self.answer_pattern else None
        return match and ToolCall(FINISH, match[1].strip())

    def render_solution(self, solution: Sequence[Sequence[str]], answer: str) -> list[str]:
        """Render the expected output for each (thought, tool, input) step of `solution`, and for `answer`."""
        outputs = [
            self.call_template.format(step=step, thought=thought, tool=tool, input=input_text)
            for step, (thought, tool, input_text) in enumerate(solution, 1)
        ]
        outputs.append(self.answer_template.format(step=len(outputs) + 1, answer=answer))
        thoughts = "".join(f" {thought}" for thought, *_ in solution)
        return [self.plan_template.format(thoughts=thoughts) + outputs[0], *outputs[1:]]


STYLES = {
    "react": PromptStyle(
        instruction="Answer each question with these actions.",
        question_affixes=("\n\nQuestion: ", "\nThought 1:"),
        result_affixes=("\nObservation: ", "\nThought {next}:"),
        stop="]",
        call_pattern=r"\nAction \d+: *(\w+)\[([^\]\n]*)\]",
        answer_pattern=None,
        signature_template="{tool}[{input}]",
        call_template=" {thought}\nAction {step}: {tool}[{input}]",
        answer_template=" The answer is {answer}.\nAction {step}: finish[{answer}]",
    ),
    "plan": PromptStyle(
        instruction="Make a plan for each goal, and carry it out with these commands.",
        question_affixes=("\n\nGoal: ", "\nPlan:"),
        result_affixes=("\nResult: ", "\nStep {next}:"),
        stop="]",
        call_pattern=r"(?:^|\nStep 1:) *(\w+)\[([^\]\n]*)\]",
        answer_pattern=None,
        signature_template="{tool}[{input}]",
        call_template=" {tool}[{input}]",
        answer_template=" finish[{answer}]",
        plan_template="{thoughts} I finish.\nStep 1:",
    ),
    "inline": PromptStyle(
        instruction="Answer each question, and call these tools within the text.",
        question_affixes=("\n\nQ: ", "\nA:"),
        result_affixes=(" ", "]"),
        stop=">\n",
        call_pattern=r"\[(\w+)\(([^\n]*)\) *->",
        answer_pattern=r"The answer is ([^\n]*?)\.? *\n",
        signature_template="{tool}({input})",
        call_template=" {thought} [{tool}({input}) ->",
        answer_template=" The answer is {answer}.\n",
    ),
}
