"""What workers share with grammar pods: the calls, their wire form, and packed masks."""
