"""One exact greedy tree, grown leaf by leaf over presorted columns."""
