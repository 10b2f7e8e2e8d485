"""The back ends, each of which turns a plan into code for one kind of device."""
