"""The course: finding its notebooks, running them through papermill, and refreshing their outputs."""
