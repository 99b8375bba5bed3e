"""The page of `ptlaunch explain --html`: one file, with no script, that fetches nothing."""
