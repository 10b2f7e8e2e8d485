"""The intermediate representations below the array IR: scalar expressions, loops and plans."""
