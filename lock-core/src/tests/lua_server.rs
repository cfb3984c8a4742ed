//! Runs the real script, with the real encoding, on virtual time and without a server.

use std::cell::RefCell;
use std::collections::HashMap;

use mlua::{Function, Lua};
use redis::{Arg, Value};
use uuid::Uuid;

use crate::backend::redis::keys::KeyNames;
use crate::backend::redis::script::{self, ScriptCall, ServerArguments};
use crate::model::{BackendEvent, ClientIdentity, Operation, Response};

pub(super) struct LuaServer {
    lua: Lua,
    scripts_by_source: RefCell<HashMap<Vec<u8>, Function>>,
}

pub(super) struct ScriptRequest<'a> {
    pub(super) client: &'a ClientIdentity,
    pub(super) batch: &'a [Operation],
    pub(super) now_micros: u64,
    pub(super) deadline_micros: u64,
    pub(super) is_subscribed: bool,
}

impl LuaServer {
    pub(super) fn new() -> LuaServer {
        let lua = Lua::new();
        lua.load(include_str!("lua_server.lua")).exec().unwrap();
        LuaServer { lua, scripts_by_source: RefCell::default() }
    }

    /// Returns the responses, and the events with the ids of their recipients.
    pub(super) fn execute(
        &self,
        request: ScriptRequest,
    ) -> (Vec<Response>, Vec<(Uuid, BackendEvent)>) {
        let names = KeyNames::new("lock:", request.client);
        let call = ScriptCall { batch: request.batch, names: &names, slot: None };
        let command = call.build_command(ServerArguments {
            acquire_deadline_ms: (request.deadline_micros / 1000) as i64,
            accepts_direct_handoff: true,
            is_script_cached: false,
        });
        let get_bytes = |argument| match argument {
            Arg::Simple(bytes) => bytes,
            _ => unreachable!("a script call has no cursor"),
        };
        let arguments: Vec<&[u8]> = command.args_iter().map(get_bytes).collect();
        let [_, source, key_count, arguments @ ..] = &arguments[..] else { unreachable!() };
        let arguments: Vec<_> =
            arguments.iter().map(|bytes| self.lua.create_string(bytes).unwrap()).collect();
        let (keys, argv) = arguments.split_at(str::from_utf8(key_count).unwrap().parse().unwrap());
        let globals = self.lua.globals();
        globals.set("KEYS", keys).unwrap();
        globals.set("ARGV", argv).unwrap();
        globals.set("now_micros", request.now_micros as f64).unwrap();
        globals.set("is_subscribed", request.is_subscribed).unwrap();

        let convert_text = |text: mlua::BString| Value::BulkString(text.into());
        let responses = call.parse_reply(match self.get_or_load_script(source).call(()).unwrap() {
            mlua::Value::Table(items) => {
                Value::Array(items.sequence_values().map(|it| convert_text(it.unwrap())).collect())
            }
            text => convert_text(self.lua.unpack(text).unwrap()),
        });

        let published: Vec<[String; 2]> = globals.get("published").unwrap();
        globals.set("published", self.lua.create_table().unwrap()).unwrap();
        let parse_event = |[channel, message]: [String; 2]| {
            let recipient = Uuid::parse_str(&channel[names.channel_prefix.len()..]).unwrap();
            (recipient, script::parse_message(message.as_bytes(), &names, true).unwrap())
        };
        let messages = published.into_iter().filter(|[_, message]| !message.is_empty());
        (responses.unwrap(), messages.map(parse_event).collect())
    }

    fn get_or_load_script(&self, source: &[u8]) -> Function {
        let mut scripts = self.scripts_by_source.borrow_mut();
        if !scripts.contains_key(source) {
            scripts.insert(source.to_vec(), self.lua.load(source).into_function().unwrap());
        }
        scripts[source].clone()
    }

    pub(super) fn get_max_entry_count(&self, now_micros: u64) -> usize {
        self.lua.globals().set("now_micros", now_micros as f64).unwrap();
        self.lua.globals().get::<Function>("get_max_entry_count").unwrap().call(()).unwrap()
    }
}

/// Fails if `.ci/run lua54` silently falls back to the default interpreter.
#[test]
fn interpreter_has_the_expected_version() {
    let expected = std::env::var("LOCK_LUA_VERSION").unwrap_or_else(|_| "5.1".to_owned());
    assert_eq!(Lua::new().globals().get::<String>("_VERSION").unwrap(), format!("Lua {expected}"));
}
