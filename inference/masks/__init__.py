"""Where the step loop gets its token masks: a compiler in this process, or grammar pods."""
