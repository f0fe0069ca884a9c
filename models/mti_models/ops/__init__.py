"""Reference operations, and the backends that override them for each kind of device."""
