// The manual's links lead somewhere, and the messages that it quotes exist.

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <regex>
#include <sstream>

namespace {

namespace fs = std::filesystem;

fs::path in_project(const char* path) {
  return fs::path(LOCKSTEP_SOURCE_DIR) / path;
}

std::string read_text(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

std::vector<std::string> captures(const std::string& text, const char* pattern) {
  const std::regex expression(pattern);
  return {std::sregex_token_iterator(text.begin(), text.end(), expression, 1),
          std::sregex_token_iterator()};
}

std::vector<std::string> anchors_in(const fs::path& page) {
  std::vector<std::string> anchors = captures(read_text(page), R"(\n#+ ([^\n]*))");
  for (std::string& anchor : anchors) {
    anchor = std::regex_replace(anchor, std::regex(R"([^\w -])"), "");
    for (char& c : anchor) c = c == ' ' ? '-' : static_cast<char>(std::tolower(c));
  }
  return anchors;
}

TEST(Manual, LinksExist) {
  std::vector<fs::path> pages{in_project("README.md"), in_project("CHANGELOG.md")};
  for (const auto& entry : fs::recursive_directory_iterator(in_project("docs"))) {
    if (entry.path().extension() == ".md") pages.push_back(entry.path());
  }
  for (const auto& page : pages) {
    for (const auto& link : captures(read_text(page), R"(\]\(([\w./#-]+)\))")) {
      const size_t mark = link.find('#');
      const fs::path target = mark == 0 ? page : page.parent_path() / link.substr(0, mark);
      EXPECT_TRUE(fs::exists(target)) << page << " links to " << link;
      if (mark != std::string::npos) {
        EXPECT_THAT(anchors_in(target), testing::Contains(link.substr(mark + 1))) << page;
      }
    }
  }
}

TEST(Manual, QuotedMessagesAreInTheSource) {
  std::string source;
  for (const char* folder : {"core/src", "kernels/src", "training/src", "amp/src", "ddp/world",
                             "ddp/replicas", "checkpoint/src", "plugin/src"}) {
    for (const auto& entry : fs::recursive_directory_iterator(in_project(folder))) {
      if (entry.is_regular_file()) source += read_text(entry.path());
    }
  }
  // Joins literals that the formatter split.
  source = std::regex_replace(source, std::regex("\"\\s*\n\\s*\""), "");
  int quotes = 0;
  const std::string page = read_text(in_project("docs/troubleshooting.md"));
  for (const auto& cell : captures(page.substr(page.find("| Message |")), R"(\n\| ([^|]*)\|)")) {
    for (const auto& quote : captures(cell, "`([^`]*)`")) {
      EXPECT_NE(source.find(quote), std::string::npos) << quote;
      ++quotes;
    }
  }
  EXPECT_GT(quotes, 10);
}

}  // namespace
