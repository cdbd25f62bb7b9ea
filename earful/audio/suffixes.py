"""Which files of a folder or a shard are taken for audio. How one is decoded follows from its content."""

# The most usual come first. Headerless formats are absent, as nothing states their rate.
_AUDIO = """
wav flac mp3 ogg opus sph m4a oga wave aiff aif aifc afc au snd caf w64 rf64 bwf nist m4b m4r weba mka aac
adts wma amr awb 3ga gsm spx mp2 m2a mpa mpga ac3 eac3 ec3 dts thd mlp ape wv tta tak mpc shn voc sox ircam
ra oma aa3 dss qcp dsf dff
"""
_VIDEO = """
mp4 m4v mov qt mkv mk3d webm avi divx wmv asf flv f4v 3gp 3g2 3gpp ts mts m2ts m2t mpg mpeg vob ogv ogm ogx
mxf nut rm rmvb dv wtv ismv isma
"""
AUDIO_SUFFIXES = tuple(f".{suffix}" for suffix in (_AUDIO + _VIDEO).split())
