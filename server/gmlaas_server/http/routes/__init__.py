"""The HTTP front doors. Each module builds one router around a `Service`."""
