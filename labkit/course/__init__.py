"""The course: its notebooks and exercises, and the commands that copy, run, check and publish it."""
