// Enums whose members Python knows by name, spelled once.
#pragma once

#include <string_view>

namespace flatparams {

// An enum's members as they are written: "kFirst, kSecond".
struct Names {
  std::string_view text;

  constexpr int size() const {
    int count = 1;
    for (char letter : text) count += letter == ',';
    return count;
  }
};

}  // namespace flatparams

// Defines the enum, and its Names as k<Enum>Names. A member's value is its position.
#define NAMED_ENUM(Enum, Integer, ...) \
  enum Enum : Integer { __VA_ARGS__ }; \
  inline constexpr Names k##Enum##Names { #__VA_ARGS__ }
