"""With this file, `tests` is found here. A folder without it loses to any installed package of that name."""
