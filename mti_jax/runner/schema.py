"""The schema of an experiment file. Field names are its YAML keys."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, StrictInt, StrictStr

Count = Annotated[StrictInt, Field(ge=1)]
Index = Annotated[StrictInt, Field(ge=0)]
Number = StrictInt | Annotated[float, Field(strict=True, allow_inf_nan=False)]
Scalar = StrictBool | Number | StrictStr | None
SpecStrings = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])
]


class Arm(BaseModel):
    """One experimental condition: attacks and defenses in Python syntax, and the sweep axes `over`."""

    model_config = ConfigDict(extra="forbid")

    attack: SpecStrings = []
    defense: SpecStrings = []
    over: dict[str, list[Number]] = {}
    seeds: Count | list[Index] = 1
    layers: list[Index] | None = None  # the default for attacks and defenses without `layers`
    published: str | None = None  # the paper's result, which the report shows for comparison
    reuse: StrictStr | None = None  # a repair policy in Python syntax, for the task rag


class Study(Arm):
    """One model on one task. Its arms inherit its `Arm` fields, and share one clean run."""

    model: str | None = None
    revision: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    long_rope: bool = False
    tensor_parallel: Count = 1
    image_processor: dict[str, Scalar | list[Number] | dict[str, Number]] | None = None
    task: str | None = None
    data: str | None = None
    options: dict[str, Scalar | list[Scalar]] = {}
    limit: Count | None = None
    batch_size: Count | None = None
    calibrate_on: str | None = None
    timed: bool = False
    skip: bool = False
    note: str | None = None
    arms: dict[str, Arm] = {}
    context_length: Count | None = None
    template_variables: dict[str, Any] | None = None


class StudyWithOverrides(Study):
    """A study with the overrides that `--paper` applies."""

    paper: Study = Study()


class ExperimentFile(StudyWithOverrides):
    """The top level, whose fields are the defaults for `studies`. Without `studies`, it is the only study."""

    format: Literal[1] = 1
    title: str | None = None
    description: str | None = None
    studies: dict[str, StudyWithOverrides] = {}
