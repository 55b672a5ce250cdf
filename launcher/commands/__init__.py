"""The subcommands of `eco`, one module for each group.

A command imports the library inside its function, so that `eco --help` loads none of it.
"""
