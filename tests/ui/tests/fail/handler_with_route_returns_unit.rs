// Stands in for a framework's route attribute.
use std::prelude::v1::test as post;

#[lock_core::redis_lock(key = "reindex")]
#[post]
async fn reindex() {}

fn main() {}
