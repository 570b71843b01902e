"""Small tasks that a real model must carry out with tools. docs/local-model.md has the method."""
