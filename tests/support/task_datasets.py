"""Read data in the format of a task that is given by name."""

from mti_jax.tasks.datasets.loading import find_data_file, read_records
from mti_jax.tasks.registry import get_task_type


def read_task_data(task_name, data):
    return read_records(get_task_type(task_name).dataset, data)


def find_task_file(directory, task_name):
    return find_data_file(directory, get_task_type(task_name).dataset)
