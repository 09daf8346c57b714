"""`Avoid`: finding the recovery that `BackupRollout` is given."""
