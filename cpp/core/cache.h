// A bounded, thread-safe map that forgets its least recently used entry.
#pragma once

#include <malloc.h>

#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>

#include "core/fork.h"

namespace kancil {

struct CacheInfo {
  size_t hits, misses, entries, capacity;
};

template <class T>
class Cache {
 public:
  using Entry = std::shared_ptr<const T>;
  explicit Cache(size_t capacity) : info_{0, 0, 0, capacity} {}

  // `make` runs unlocked, so it may use the cache, and publishes nothing if it throws. An evicted
  // entry lives on for those who still hold it.
  template <class Make>
  Entry get(const std::string& key, Make make) {
    std::unique_lock lock(bookkeeping());
    if (auto found = index_.find(key); found != index_.end()) {
      ++info_.hits;
      recent_.splice(recent_.begin(), recent_, found->second);
      return found->second->second;
    }
    lock.unlock();
    Entry entry = std::make_shared<const T>(make());
    lock.lock();
    ++info_.misses;
    if (index_.contains(key)) return entry;
    recent_.emplace_front(key, entry);
    index_[recent_.front().first] = recent_.begin();
    if (recent_.size() > info_.capacity) {
      index_.erase(recent_.back().first);
      recent_.pop_back();
      // Entries that keep being replaced leave holes in the heap, which would stay resident.
      const bool due = info_.misses % 1024 == 0;
      lock.unlock();
      if (due) malloc_trim(0);
    }
    return entry;
  }

  CacheInfo info() {
    std::lock_guard lock(bookkeeping());
    info_.entries = recent_.size();
    return info_;
  }

  void clear() {
    std::lock_guard lock(bookkeeping());
    index_.clear();
    recent_.clear();
  }

 private:
  using List = std::list<std::pair<std::string, Entry>>;
  List recent_;
  std::unordered_map<std::string_view, typename List::iterator> index_;
  CacheInfo info_;
};

}  // namespace kancil
