# Writes OUTPUT, which defines get_embedded_files() with the bytes of FILES.
foreach(path IN LISTS FILES)
  cmake_path(GET path FILENAME name)
  file(READ ${path} hex HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${hex}")
  string(APPEND entries "      {\"${name}\", \"${escaped}\"sv},\n")
endforeach()

file(WRITE ${OUTPUT} "#include \"coordinator/dashboard/embedded_file.h\"

std::span<const allot::coordinator::dashboard::EmbeddedFile> allot::coordinator::dashboard::get_embedded_files() {
  using namespace std::string_view_literals;
  static constexpr EmbeddedFile kFiles[] = {
${entries}  };
  return kFiles;
}
")
