target_sources(mtier_banks PRIVATE directory.cc disk_bank.cc file_segment.cc files.cc share_file.cc)
