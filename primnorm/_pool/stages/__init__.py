"""The stages that pool one tile."""
