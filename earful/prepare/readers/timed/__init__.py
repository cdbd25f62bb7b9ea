"""Transcripts with times beside the audio: subtitles, TextGrid, ELAN, Audacity labels, STM and RTTM."""
