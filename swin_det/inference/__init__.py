"""Running a checkpoint or an exported file on images and videos."""
