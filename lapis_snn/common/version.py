"""The version of the library, kept apart so that the build reads it without torch."""

VERSION = "0.2.0"
